// Metal's standard library, as C++. dialect.py makes the few changes to a kernel's text that
// macros cannot.
#pragma once

#include "../interface.h"
#include "keywords.h"
#include "traits.h"
#include "vectors.h"
#include "maths.h"
#include "integers.h"
#include "relational.h"
#include "geometry.h"
#include "simd.h"
#include "simdgroup_matrix.h"
#include "atomics.h"
#include "checks.h"
