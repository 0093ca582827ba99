// The library's one translation unit. Each header binds its own kernels, through `ffi.h`.
#include "attention.h"
#include "delta_rule.h"
#include "heads.h"
#include "matmul/linear.h"
#include "matmul/low_rank.h"
#include "matmul/quantized_linear.h"
#include "routing.h"
#include "rowwise.h"
#include "sampler.h"

namespace tokenloom {

#pragma GCC visibility push(default)
extern "C" void tokenloom_set_threads(int threads) { ThreadPool::shared().resize(threads); }
extern "C" const char* tokenloom_instruction_set() { return kInstructionSet; }
#pragma GCC visibility pop

}  // namespace tokenloom
