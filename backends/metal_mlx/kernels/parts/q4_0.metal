// Q4_0: scale * (nibble - 8). The low nibbles are the first 16 weights.
struct Block {
    half scale;
    Bytes16 nibbles;
};

<% include "parts/in_order.metal" %>

METAL_FUNC Piece read_piece(const device uint8_t* row, uint index) {
    const Block block = ((const device Block*)row)[index];
    const uint4 nibbles = words_of(block.nibbles);
    Piece piece;
    piece.levels[0] = nibbles & 0x0f0f0f0fu;
    piece.levels[1] = (nibbles >> 4u) & 0x0f0f0f0fu;
    piece.scales = float2(float(block.scale));
    piece.offsets = -8.0f * piece.scales;
    return piece;
}
