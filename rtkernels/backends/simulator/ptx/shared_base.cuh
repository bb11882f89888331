// The host version of kernels_cu/common/ptx/shared_base.cuh.
#pragma once

inline uint8_t* shared_base(void* pointer) { return static_cast<uint8_t*>(pointer); }
