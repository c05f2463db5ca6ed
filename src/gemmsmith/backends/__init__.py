"""Where kernels run. Each back end is imported only when it is used."""
