"""Which kernel, with which params. Everything here is a pure function of a Problem and a Device."""
