"""Graphs of operators, and the passes from a traced function to a schedule. Knows no back end.

trace -> differentiate -> expand -> choose layouts -> fuse -> place buffers
"""
