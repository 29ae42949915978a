#define GAP 16

METAL_FUNC uint place_of(uint index) {
    return 32 * index;
}
