// Goes before llama.cpp's sources. gcc 12 takes this intrinsic to read only 8 of its 64 bytes, and
// drops the stores to the rest, so llama.cpp would crash on a processor with AMX.
#ifdef __AMX_TILE__
#include <immintrin.h>
#define _tile_loadconfig(shapes) __asm__ volatile("ldtilecfg (%0)" : : "r"(shapes) : "memory")
#endif
