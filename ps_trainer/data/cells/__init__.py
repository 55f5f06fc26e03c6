"""The cells that every format produces, and the kernels that read a cell as a number or an id."""
