//! Sizes in bytes, and their names in results.

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub fn size_name(bytes: usize) -> String {
    match bytes {
        GIB.. => format!("{}GiB", bytes / GIB),
        MIB.. => format!("{}MiB", bytes / MIB),
        1024.. => format!("{}KiB", bytes >> 10),
        _ => format!("{bytes}B"),
    }
}
