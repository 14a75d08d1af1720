"""Ordinary programs on other people's libraries, each of which can take busway's advice.

Models have random weights. With `TINY=1` they are small and run on the CPU, which checks the code
but measures nothing.
"""
