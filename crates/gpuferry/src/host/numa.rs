//! Keeps workers near the GPU. A page goes to the node of the thread that first touches it,
//! so each worker's slots follow. All of this is a preference: failures are ignored.

/// The node of a PCI device such as `0000:3B:00.0`.
pub(crate) fn node_of(pci_bus_id: &str) -> Option<usize> {
    let path = format!("/sys/bus/pci/devices/{}/numa_node", pci_bus_id.to_lowercase());
    // An unknown node reads as -1.
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Gives the calling thread the process's affinity, since it inherits that of whichever thread
/// started it, narrowed to `node` if that leaves at least `wanted` cores.
#[cfg(target_os = "linux")]
pub(crate) fn settle_thread(node: Option<usize>, wanted: usize) {
    let list = node.and_then(|node| {
        std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()
    });
    let local = parse_cpu_list(&list.unwrap_or_default());
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: a zeroed `cpu_set_t` is the empty set, both calls get its true size, and every
    // index is below `CPU_SETSIZE`.
    unsafe {
        let (mut allowed, mut near) = std::mem::zeroed::<(libc::cpu_set_t, libc::cpu_set_t)>();
        if libc::sched_getaffinity(libc::getpid(), size, &mut allowed) != 0 {
            return;
        }
        for cpu in local.into_iter().filter(|&cpu| cpu < libc::CPU_SETSIZE as usize) {
            if libc::CPU_ISSET(cpu, &allowed) {
                libc::CPU_SET(cpu, &mut near);
            }
        }
        let chosen = if libc::CPU_COUNT(&near) as usize >= wanted { near } else { allowed };
        if libc::CPU_COUNT(&chosen) as usize >= wanted {
            libc::sched_setaffinity(0, size, &chosen);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn settle_thread(_node: Option<usize>, _wanted: usize) {}

/// Reads the kernel's `0-3,8` notation.
#[cfg(any(target_os = "linux", test))]
fn parse_cpu_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_lists_hold_ranges_and_single_cores() {
        assert_eq!(super::parse_cpu_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert_eq!(super::parse_cpu_list(""), [0; 0]);
    }
}
