//! Raw bindings to the system's DPDK. Names that start with `sl_` are declared in `shim/shim.h`.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
