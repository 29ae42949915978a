// Q5_K: 256 weights, with a scale and an offset for every 32. The fifth bit of weight 32 * i + j
// is bit i of byte j.
struct Block {
    Bytes16 head;
    Bytes16 fifth_bits[2];
    Bytes16 nibbles[8];
};

<% include "parts/k_scales.metal" %>

METAL_FUNC Piece read_piece(const device uint8_t* row, uint index) {
    const device Block* block = (const device Block*)row + index / 8;
    const uint quarter = index / 2 % 4;
    const uint4 nibbles = words_of(block->nibbles[index % 8]);
    const uint4 fifths = words_of(block->fifth_bits[index % 2]) >> (2 * quarter);
    Piece piece;
    piece.levels[0] = (nibbles & 0x0f0f0f0fu) | ((fifths << 4u) & 0x10101010u);
    piece.levels[1] = ((nibbles >> 4u) & 0x0f0f0f0fu) | ((fifths << 3u) & 0x10101010u);
    set_scales(piece, words_of(block->head), quarter);
    return piece;
}
