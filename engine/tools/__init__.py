"""What the commands `bench`, `convert`, `doctor` and `plan` run."""
