//! How many cores and how much memory this process may use.

use std::path::{Path, PathBuf};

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
    let limit = cgroup_memory(&read_or_empty("/proc/self/cgroup"), read_or_empty, false);
    limit.map_or(physical, |limit| limit.min(physical))
}

/// What the system and the cgroups could give without swapping. If neither tells, that is all.
pub(crate) fn available_memory() -> usize {
    let kibibytes = field(&read_or_empty("/proc/meminfo"), "MemAvailable:");
    let in_cgroups = cgroup_memory(&read_or_empty("/proc/self/cgroup"), read_or_empty, true);
    kibibytes.map(|count| count << 10).into_iter().chain(in_cgroups).min().unwrap_or(usize::MAX)
}

fn read_or_empty(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number after a name at the start of a line.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

/// The lowest limit on any of the process's cgroups or their ancestors, in version 1 or 2. With
/// `less_used`, each is less what that group holds and can't give back, as it can its page cache.
fn cgroup_memory(
    membership: &str,
    read: impl Fn(PathBuf) -> String,
    less_used: bool,
) -> Option<usize> {
    let lowest = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file, counts) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max", ["anon", "shmem"]),
            "memory" => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"])
            }
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        let room = groups.map(|group| Path::new(root).join(group)).filter_map(|folder| {
            let limit: usize = read(folder.join(file)).trim().parse().ok()?;
            let stat = if less_used { read(folder.join("memory.stat")) } else { String::new() };
            Some(limit.saturating_sub(counts.iter().filter_map(|name| field(&stat, name)).sum()))
        });
        room.min()
    };
    membership.lines().filter_map(lowest).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(membership: &str, files: &[(&str, &str)], less_used: bool) -> Option<usize> {
        let read = |path: PathBuf| {
            files
                .iter()
                .filter(|(name, _)| Path::new(name) == path)
                .map(|(_, text)| *text)
                .collect()
        };
        cgroup_memory(membership, read, less_used)
    }

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<usize> {
        room(membership, files, false)
    }

    #[test]
    fn what_a_container_holds_is_not_available_but_its_page_cache_is() {
        let stat = ("/sys/fs/cgroup/memory.stat", "anon_thp 7\nanon 50\nfile 12\nshmem 5\n");
        assert_eq!(room("0::/\n", &[("/sys/fs/cgroup/memory.max", "64\n"), stat], true), Some(9));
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
