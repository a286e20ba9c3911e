"""The oracle for torch callables."""
