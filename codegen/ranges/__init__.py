"""The range of every value: searched for, and proved where it can be."""
