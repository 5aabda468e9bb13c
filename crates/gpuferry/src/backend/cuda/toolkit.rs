//! Finds NVRTC and CUDA's headers, in a toolkit or in the packages of pip and conda.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};

use crate::host::environment;

/// The files that may be NVRTC, the most wanted first. A bare name is for the library path.
pub(super) fn nvrtc_candidates(driver_major: u32) -> Vec<PathBuf> {
    // A driver loads nothing from a compiler of a later major version.
    let versioned = Vec::from_iter((12..=driver_major).rev().map(|n| format!("libnvrtc.so.{n}")));
    let unversioned = ["libnvrtc.so".to_owned()];
    let files = |names: &[String], folders: &[PathBuf]| {
        let paths = names.iter().flat_map(|name| folders.iter().map(move |at| at.join(name)));
        Vec::from_iter(paths.filter(|path| path.components().count() == 1 || path.exists()))
    };
    let libraries = |roots: Vec<PathBuf>| {
        Vec::from_iter(roots.iter().flat_map(|root| [root.join("lib64"), root.join("lib")]))
    };
    if let Some(path) = environment::variable("GPUFERRY_NVRTC").map(PathBuf::from) {
        let folders = [vec![path.clone()], libraries(vec![path.clone()])].concat();
        let inside = files(&[&versioned[..], &unversioned].concat(), &folders);
        return if inside.is_empty() { vec![path] } else { inside };
    }
    let named = [vec![PathBuf::new()], libraries(named_roots())].concat();
    let others = libraries(other_roots());
    [files(&versioned, &named), files(&versioned, &others), files(&unversioned, &named)].concat()
}

/// The folders with CUDA's headers for the NVRTC at `library`: those installed with it, or else
/// any of its major version. Headers of another one use built-ins that it may lack.
pub(super) fn include_folders(library: Option<&Path>, major: u32) -> Vec<PathBuf> {
    let paths = library.into_iter().flat_map(|path| [path.canonicalize().ok(), Some(path.into())]);
    // Debian has the library two folders below the root, in lib/x86_64-linux-gnu.
    let own = Vec::from_iter(
        paths
            .flatten()
            .flat_map(|path| Vec::from_iter(path.ancestors().skip(2).take(2).map(Path::to_owned))),
    );
    let roots = own.into_iter().chain(named_roots()).chain(other_roots());
    let mut folders = roots.flat_map(|root| {
        let conda = matches(&root, "targets/*/include");
        [vec![root.join("include"), root.with_file_name("cuda_runtime/include")], conda].concat()
    });
    let Some(main) = folders.find(|folder| headers_major(folder) == Some(major)) else {
        return Vec::new();
    };
    // libcu++ has its own folder in CUDA 13. In pip's CUDA 12, it and `crt/` have their own packages.
    let packages = ["../../cuda_cccl/include", "../../cuda_nvcc/include"];
    let more = ["cccl"].iter().chain(&packages).filter_map(|at| main.join(at).canonicalize().ok());
    [vec![main.clone()], more.collect()].concat()
}

fn headers_major(folder: &Path) -> Option<u32> {
    let text = std::fs::read_to_string(folder.join("cuda_runtime_api.h")).ok()?;
    let version = text.split_once("#define CUDART_VERSION")?.1.split_whitespace().next()?;
    Some(version.parse::<u32>().ok()? / 1000)
}

/// The toolkits that the user or the system has chosen.
fn named_roots() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(environment::variable);
    named.chain(["/usr/local/cuda".into()]).map(PathBuf::from).collect()
}

/// The packages of each Python environment in use, and then toolkits of other versions.
fn other_roots() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let python = std::env::split_paths(&path)
        .map(|folder| folder.join("python3"))
        .find(|program| program.is_absolute() && program.exists());
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(environment::variable);
    let prefixes = active
        .map(PathBuf::from)
        .chain(python.and_then(|program| Some(program.parent()?.parent()?.to_owned())))
        .chain(std::env::home_dir().map(|home| home.join(".local")))
        .chain(["/usr/local".into()]);
    let packages = prefixes.flat_map(|prefix| {
        let pip = |name| matches(&prefix, &format!("lib/python3*/*-packages/nvidia/{name}"));
        [pip("cu[0-9]*"), pip("cuda_nvrtc"), pip("cuda_runtime"), vec![prefix.clone()]].concat()
    });
    let versions = matches(Path::new("/usr/local"), "cuda-*");
    packages.chain(versions.into_iter().rev()).chain(["/opt/cuda".into()]).collect()
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}
