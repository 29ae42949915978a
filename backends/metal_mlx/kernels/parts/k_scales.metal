// A block is four quarters. The low nibbles of a quarter's 32 bytes are its first 32 weights.
#define GAP 32

METAL_FUNC uint place_of(uint index) {
    return index / 2 * 64 + index % 2 * 16;
}

// A head is two halves, and then a 6-bit multiple of each for every 32 weights. The first four
// multiples of each fill a word's low bits; the rest have a nibble of the last word and the top two.
METAL_FUNC void set_scales(thread Piece& piece, uint4 head, uint quarter) {
    const half2 units = as_type<half2>(head.x);
    const uint2 early = uint2(head.y, head.z);
    const uint2 late = (uint2(head.w, head.w >> 4) & 0x0f0f0f0fu) | ((early >> 2u) & 0x30303030u);
    const uint2 both = (quarter < 2 ? early : late) >> (quarter % 2 * 16);
    piece.scales = float(units.x) * float2(float(both.x & 63), float((both.x >> 8) & 63));
    piece.offsets = -float(units.y) * float2(float(both.y & 63), float((both.y >> 8) & 63));
}
