// Moves each of the low 16 bits to bit 4 of a byte. The product's terms do not overlap.
METAL_FUNC uint4 spread(uint bits) {
    const uint4 fours = uint4(bits, bits >> 4, bits >> 8, bits >> 12) & 0xfu;
    return (fours * 0x02040810u) & 0x10101010u;
}
