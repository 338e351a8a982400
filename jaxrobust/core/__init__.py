"""What every layer uses: arrays with a row for each example, their shapes and their checks."""
