// Q4_K: 256 weights, with a scale and an offset for every 32.
struct Block {
    Bytes16 head;
    Bytes16 nibbles[8];
};

<% include "parts/k_scales.metal" %>

METAL_FUNC Piece read_piece(const device uint8_t* row, uint index) {
    const device Block* block = (const device Block*)row + index / 8;
    const uint4 nibbles = words_of(block->nibbles[index % 8]);
    Piece piece;
    piece.levels[0] = nibbles & 0x0f0f0f0fu;
    piece.levels[1] = (nibbles >> 4u) & 0x0f0f0f0fu;
    set_scales(piece, words_of(block->head), index / 2 % 4);
    return piece;
}
