//! Finds DPDK through pkg-config, compiles the shims and generates the bindings.

use std::path::PathBuf;
use std::process::{Command, exit};

const INSTALL: &str = "apt-get install libdpdk-dev libclang-dev pkg-config gcc";

const FUNCTIONS: &[&str] = &[
    "sl_.*",
    "rte_dev_probe",
    "rte_eal_(init|hotplug_remove|alarm_set)",
    "rte_eth_(allmulticast_enable|promiscuous_enable|macaddr_get|stats_get)",
    "rte_eth_dev_(adjust_nb_rx_tx_desc|close|configure|get_port_by_name|info_get|socket_id|start|stop)",
    "rte_eth_dev_(callback_register|reset|set_mtu)",
    "rte_eth_dev_(default_mac_addr_set|mac_addr_add|mac_addr_remove|set_mc_addr_list|vlan_filter)",
    "rte_eth_add_rx_callback",
    "rte_eth_[rt]x_queue_setup",
    "rte_eth_xstats_get(_names)?",
    "rte_get_tsc_hz",
    "rte_pktmbuf_pool_create",
    "rte_strerror",
    "rte_thread_(register|unregister)",
];

fn fail(cause: impl std::fmt::Display) -> ! {
    eprintln!("{cause}\n\nOn Debian or Ubuntu, run: {INSTALL}");
    exit(1)
}

fn main() {
    println!("cargo::rerun-if-changed=shim");
    let mut dpdk = pkg_config::Config::new();
    dpdk.atleast_version("22.11");
    if dpdk.clone().cargo_metadata(false).probe("libdpdk").is_err() {
        fail("pkg-config finds no DPDK 22.11 or later (libdpdk.pc).");
    }

    // The pkg-config crate drops `-include` and `-march`, without which the headers don't compile.
    let program = std::env::var("PKG_CONFIG").unwrap_or_else(|_| "pkg-config".into());
    let output = Command::new(program).args(["--cflags", "libdpdk"]).output();
    let flags = output.unwrap_or_else(|error| fail(error)).stdout;
    let flags: Vec<&str> =
        str::from_utf8(&flags).expect("UTF-8 flags").split_whitespace().collect();

    let mut shims = cc::Build::new();
    for flag in &flags {
        shims.flag(flag);
    }
    shims.files(["shim/shim.c", "shim/guard.c"]).opt_level(3).compile("shim");
    // After the shims, so that the linker meets the libraries after their users.
    dpdk.probe("libdpdk").unwrap_or_else(|error| fail(error));

    let generate = || {
        bindgen::builder()
            .header("shim/shim.h")
            .clang_args(&flags)
            .allowlist_function(FUNCTIONS.join("|"))
            .allowlist_var("SL_.*")
            .blocklist_type("rte_mbuf|rte_mempool|rte_ring")
            .raw_line("#[repr(C)] pub struct rte_ring([u8; 0]);")
            .raw_line("#[repr(C)] pub struct rte_mbuf([u8; 0]);")
            .raw_line("#[repr(C)] pub struct rte_mempool([u8; 0]);")
            .derive_default(true)
            .generate_comments(false)
            .generate()
    };
    // bindgen panics when it can't load libclang.
    let bindings = std::panic::catch_unwind(generate)
        .unwrap_or_else(|_| fail("bindgen could not load libclang."))
        .unwrap_or_else(|error| fail(error));
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindings.write_to_file(out.join("bindings.rs")).expect("OUT_DIR is writable");
}
