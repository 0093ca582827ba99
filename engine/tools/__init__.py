"""The implementations of the commands `bench`, `convert`, `doctor` and `plan`."""
