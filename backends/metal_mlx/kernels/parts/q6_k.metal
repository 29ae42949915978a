// Q6_K: 256 weights, each unit * scale * (level - 32), with a scale for every 16. On either side of
// a block, the low nibbles are the first 64 weights, and the top bits of weight 32 * i + j are pair
// i of byte j.
struct Block {
    Bytes16 nibbles[8];
    Bytes16 top_bits[4];
    int8_t scales[16];
    half unit;
};

#define GAP 64

METAL_FUNC uint place_of(uint index) {
    return index / 4 * 128 + index % 4 * 16;
}

METAL_FUNC Piece read_piece(const device uint8_t* row, uint index) {
    const device Block* block = (const device Block*)row + index / 8;
    const uint side = index / 4 % 2;
    const uint4 nibbles = words_of(block->nibbles[index % 8]);
    const uint4 tops = words_of(block->top_bits[2 * side + index % 2]) >> (index & 2);
    const uint first = 8 * side + index % 4;
    Piece piece;
    piece.levels[0] = (nibbles & 0x0f0f0f0fu) | ((tops << 4u) & 0x30303030u);
    piece.levels[1] = ((nibbles >> 4u) & 0x0f0f0f0fu) | (tops & 0x30303030u);
    piece.scales =
        float(block->unit) * float2(float(block->scales[first]), float(block->scales[first + 4]));
    piece.offsets = -32.0f * piece.scales;
    return piece;
}
