"""C compilers and the linker."""
