//! The packet engine: bytes in, verdict out. It does no I/O and reads no clock.
