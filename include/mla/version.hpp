// The library's version. The CMake package reads it from here.
#pragma once

#define MLA_VERSION_MAJOR 0
#define MLA_VERSION_MINOR 2
#define MLA_VERSION_PATCH 0
#define MLA_VERSION ((MLA_VERSION_MAJOR * 10000) + (MLA_VERSION_MINOR * 100) + MLA_VERSION_PATCH)
