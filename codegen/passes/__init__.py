"""From a Program to another of the same meaning, or to facts about one."""
