"""A call's arguments become a Problem, which is planned, packed and launched."""
