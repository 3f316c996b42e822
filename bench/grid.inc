// The grid, as batch x length. groups.hpp includes this file, and the Python scripts read its quoted shapes.
"4x1024", "4x8192", "32x1024", "32x8192", "64x1024", "64x8192", "256x1024", "256x8192",
