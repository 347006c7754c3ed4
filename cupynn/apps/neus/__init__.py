"""`cupynn fit neus`: a surface from photographs."""
