// What Python needs to know to pack weights for this build.
#include "common.h"

const i64 dllm_lanes = LANES, dllm_panel = PANEL, dllm_int8_tile = INT8_TILE;
const i64 dllm_cached_rows = CACHED_ROWS;
