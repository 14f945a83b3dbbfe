"""The parts of `mask_tools.study` and `mask_tools.report`."""
