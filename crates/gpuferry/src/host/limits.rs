//! How many cores and how much memory this process may use.

use std::path::Path;

/// Follows the affinity mask and the cgroup's CPU quota, rounded down to at least one.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The size of the last-level cache, where the system tells.
pub(crate) fn last_cache() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
    size.trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
}

/// Physical memory, or the cgroup's limit where that is lower.
pub(crate) fn memory() -> usize {
    // SAFETY: `sysconf` takes no pointers and only reads system settings.
    let (pages, page_size) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    let physical = (pages.max(0) as usize).saturating_mul(page_size.max(0) as usize);
    let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_memory_limit(&membership, |path| std::fs::read_to_string(path).ok());
    limit.map_or(physical, |limit| limit.min(physical))
}

/// What the system could give without swapping. Where it doesn't tell, that is taken to be all.
pub(crate) fn available_memory() -> usize {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let value =
        info.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    value.and_then(|kib| kib.trim().parse::<usize>().ok()?.checked_mul(1024)).unwrap_or(usize::MAX)
}

/// The lowest limit on any of the process's cgroups or their ancestors, in version 1 or 2.
fn cgroup_memory_limit(membership: &str, read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let limit_files = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        Some(groups.map(|group| Path::new(root).join(group).join(file)).collect::<Vec<_>>())
    };
    let files = membership.lines().filter_map(limit_files).flatten();
    files.filter_map(|file| read(&file)?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<usize> {
        cgroup_memory_limit(membership, |path| {
            files.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| text.to_string())
        })
    }

    #[test]
    fn an_ancestors_limit_binds() {
        let files =
            [("/sys/fs/cgroup/a/b/memory.max", "max\n"), ("/sys/fs/cgroup/a/memory.max", "4096\n")];
        assert_eq!(limit("0::/a/b\n", &files), Some(4096));
    }

    #[test]
    fn a_version_1_container_sees_its_limit_at_the_root() {
        let files = [("/sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n")];
        assert_eq!(limit("3:cpu:/x\n4:memory:/docker/abc\n", &files), Some(8192));
    }

    #[test]
    fn no_cgroup_means_no_limit() {
        assert_eq!(limit("", &[]), None);
    }
}
