"""The programs that stages run on Ray, started by module name."""
