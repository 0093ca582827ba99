"""Settings for a model on a TPU slice, one TOML file each. Data only."""
