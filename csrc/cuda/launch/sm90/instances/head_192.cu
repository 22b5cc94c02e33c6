#include "cuda/launch/sm90/family.cuh"

template struct jaxflash::cuda::sm90::Family<__nv_bfloat16, 192, 128>;
template struct jaxflash::cuda::sm90::Family<__half, 192, 128>;
template struct jaxflash::cuda::sm90::Family<__nv_bfloat16, 192, 192>;
template struct jaxflash::cuda::sm90::Family<__half, 192, 192>;
