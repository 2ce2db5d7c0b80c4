"""A plant as the blocks take it."""
