// The ranges of the integer types.
#pragma once

constexpr int MAX_INT32 = 0x7FFFFFFF;
