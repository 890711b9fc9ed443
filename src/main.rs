fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    return_large_blocks();
    tallyhook::internal::main()
}

/// Once glibc has freed one large block, it keeps later ones for reuse, in each thread's own heap.
/// A few large bodies would then leave the process large for good. A fixed threshold prevents that.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn return_large_blocks() {
    use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};

    // SAFETY: `mallopt` takes plain numbers, and no other thread is running yet.
    unsafe {
        mallopt(M_MMAP_THRESHOLD, 1 << 20);
        mallopt(M_TRIM_THRESHOLD, 2 << 20);
    }
}
