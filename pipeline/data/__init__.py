"""Recorded inputs."""
