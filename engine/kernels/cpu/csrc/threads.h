// Runs a loop's items on all cores. No kernel's result depends on which thread runs an item.
//
// A decode step is hundreds of loops of a few microseconds each, and waking a thread of XLA's pool
// takes longer than that. So these workers poll for the next loop, and sleep only between steps.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

namespace tokenloom {

// Flushes denormal floats to zero while it lives, as XLA does. Every thread must round alike.
class FlushDenormals {
 public:
  FlushDenormals() : before_(get()) {
    if (~before_ & kFlush) set(before_ | kFlush);
  }
  ~FlushDenormals() {
    if (~before_ & kFlush) set(before_);
  }

 private:
#ifdef X86
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif
  const uint64_t before_;
};

// Leaves the core's execution units to its other hardware thread for a moment.
INLINE void relax() {
#ifdef X86
  _mm_pause();
#else
  asm volatile("yield");
#endif
}

class ThreadPool {
 public:
  // The pool is never destroyed, since its workers may still poll while the process exits.
  static ThreadPool& shared() {
    static ThreadPool* pool = new ThreadPool;
    return *pool;
  }

  // The caller of a loop counts as one of the threads.
  void resize(int threads) {
    std::lock_guard<std::mutex> lock(in_use_);
    if (threads == int(shares_.size())) return;
    stopping_ = true;
    wake_workers();
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;
    shares_ = std::vector<Share>(threads);
    size_ = threads;
    try {
      for (int index = 1; index < threads; ++index) workers_.emplace_back([=] { serve(index); });
    } catch (const std::system_error&) {
      // If the system limits threads, those that did start steal the work of the others.
    }
  }

  int size() const { return size_; }

  template <class Body>
  void run(int64_t items, const Body& body) {
    const FlushDenormals mode;
    // When several devices or engines call at once, one has the workers and the others work alone.
    std::unique_lock<std::mutex> lock(in_use_, std::defer_lock);
    if (items < 2 || !lock.try_lock() || workers_.empty()) {
      for (int64_t item = 0; item < items; ++item) body(item);
      return;
    }
    body_ = &body;
    call_ = [](const void* body, int64_t item) { (*static_cast<const Body*>(body))(item); };
    const int64_t threads = shares_.size();
    for (int64_t index = 0; index < threads; ++index) {
      shares_[index].next.store(items * index / threads, std::memory_order_relaxed);
      shares_[index].end = items * (index + 1) / threads;
    }
    state_ += kLoop + kOpen;
    if (sleepers_) wake_workers();
    work(0);
    state_ -= kOpen;
    wait_until([&] { return (state_ & kInside) == 0; });
  }

 private:
  // Each thread starts on its own range of items, so that it reads memory in order. Then it steals
  // from the other threads' ranges.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // `state_` packs three fields: the number of workers inside the loop, whether more may join it,
  // and a count of loops.
  static constexpr uint64_t kOpen = 1 << 20, kInside = kOpen - 1, kLoop = 2 * kOpen;
  static constexpr std::chrono::microseconds kPatience{1000};

  void work(int first) {
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(first + turn) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t item = share.next.fetch_add(1, std::memory_order_relaxed);
        if (item < share.end) call_(body_, item);
      }
    }
  }

  void serve(int index) {
    const FlushDenormals mode;
    for (uint64_t served = state_ / kLoop; !stopping_;) {
      wait_until([&] { return state_ / kLoop != served || stopping_; });
      const uint64_t state = state_++;
      served = state / kLoop;
      if (state & kOpen) work(index);
      if ((--state_ & (kOpen | kInside)) == 0 && sleepers_) wake_workers();
    }
  }

  // Polls for a while, and then sleeps. It yields while polling, so that the server's other threads
  // get a core now, and do not preempt a worker in an item that all the others are waiting for.
  template <class Ready>
  void wait_until(Ready ready) {
    if (ready()) return;
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (std::chrono::steady_clock::now() < deadline) {
      for (int poll = 0; poll < 16; ++poll) {
        if (ready()) return;
        relax();
      }
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(sleeping_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void wake_workers() {
    { std::lock_guard<std::mutex> lock(sleeping_); }
    wake_.notify_all();
  }

  alignas(64) std::atomic<uint64_t> state_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::vector<Share> shares_;
  std::atomic<int> size_{1}, sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::mutex in_use_, sleeping_;
  std::condition_variable wake_;
  std::vector<std::thread> workers_;
};

// Calls `body(item)` once for each item in [0, items), and returns when all are done.
template <class Body>
void parallel_for(int64_t items, const Body& body) {
  ThreadPool::shared().run(items, body);
}

// Returns thread-local scratch of at least `count` floats, valid until this thread's next call.
inline float* thread_scratch(size_t count) {
  thread_local std::vector<Floats> scratch;
  if (scratch.size() * kLanes < count) scratch.resize(ceil_div(count, kLanes));
  return reinterpret_cast<float*>(scratch.data());
}

}  // namespace tokenloom
