//! Compiles CUDA source with NVRTC, which is loaded on first use.
#![allow(non_snake_case, reason = "the names are NVRTC's")]

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

use super::driver::{load_failure, text_of};
use super::table::{Handle, entry_points};
use super::toolkit;
use crate::error::{Error, Result};
use crate::info::Version;

entry_points!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcCompileProgram(Handle, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut c_char);
    nvrtcGetPTXSize(Handle, *mut usize);
    nvrtcGetPTX(Handle, *mut c_char);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut c_char);
} optional {});

/// One translation unit.
pub(crate) struct Unit<'a> {
    pub(crate) name: &'a str,
    pub(crate) text: &'a str,
    /// Names and contents.
    pub(crate) headers: &'a [(String, String)],
    pub(crate) options: &'a [String],
}

pub(crate) enum Compiled {
    Cubin(Vec<u8>),
    Ptx(String),
}

/// Gives a cubin where NVRTC knows the architecture, since a driver takes cubins from newer
/// compilers of its major version but not their PTX. Otherwise gives PTX for an older one.
pub(crate) fn compile(unit: &Unit<'_>, architecture: Version, driver: Version) -> Result<Compiled> {
    let wanted = number_of(architecture);
    let (Compiler { nvrtc, include_options, .. }, nearest) =
        Compiler::choose(architecture, driver)?;
    let target = format!(
        "--gpu-architecture={}_{nearest}",
        if nearest == wanted { "sm" } else { "compute" }
    );
    let names_target =
        |option: &String| option.starts_with("--gpu-architecture") || option.starts_with("-arch");
    let target = (!unit.options.iter().any(names_target)).then_some(&target);
    let options = CStrings::new(target.into_iter().chain(unit.options).chain(include_options))?;

    let program = Program::new(nvrtc, unit)?;
    // SAFETY: the program is live, and `options` holds that many C strings.
    let status = unsafe {
        (nvrtc.nvrtcCompileProgram)(program.handle, options.count(), options.pointers.as_ptr())
    };
    if status != 0 {
        let mut log =
            text_of(&program.fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog));
        if include_options.is_empty() && log.contains("open source file") {
            log += &format!(
                "\nCUDA {}'s own headers were not found; for them, set CUDA_HOME to its toolkit, or install its runtime with pip",
                nvrtc.major_version()
            );
        }
        return Err(Error::Compile {
            what: format!("{} did not compile (NVRTC status {status})", unit.name),
            log,
        });
    }
    Ok(match program.fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN) {
        cubin if cubin.is_empty() => {
            Compiled::Ptx(text_of(&program.fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)))
        }
        cubin => Compiled::Cubin(cubin),
    })
}

/// As NVRTC numbers it: 90 for compute capability 9.0.
fn number_of(architecture: Version) -> c_int {
    (architecture.major * 10 + architecture.minor) as c_int
}

/// One installation of NVRTC.
struct Compiler {
    nvrtc: Nvrtc,
    architectures: Vec<c_int>,
    /// They follow the user's options, so that the user's headers come first.
    include_options: Vec<String>,
}

impl Compiler {
    /// The first that knows the architecture, or else the first that knows an older one, with the
    /// nearest that it knows. Each is loaded only if those before it don't know the architecture.
    fn choose(architecture: Version, driver: Version) -> Result<(&'static Self, c_int)> {
        type Candidate = (PathBuf, OnceLock<Result<Compiler, String>>);
        static CANDIDATES: OnceLock<Vec<Candidate>> = OnceLock::new();
        let candidates = CANDIDATES.get_or_init(|| {
            let paths = toolkit::nvrtc_candidates(driver.major);
            paths.into_iter().map(|path| (path, OnceLock::new())).collect()
        });
        let wanted = number_of(architecture);
        let (mut older, mut too_new, mut failure) = (None, None, None);
        for (path, loaded) in candidates {
            let compiler = match loaded.get_or_init(|| Self::load(path)) {
                Ok(compiler) => compiler,
                Err(reason) => {
                    failure.get_or_insert_with(|| reason.clone());
                    continue;
                }
            };
            match compiler.architectures.iter().copied().filter(|&known| known <= wanted).max() {
                Some(nearest) if nearest == wanted => return Ok((compiler, nearest)),
                Some(nearest) => older = older.or(Some((compiler, nearest))),
                None => too_new = too_new.or(Some(compiler.nvrtc.major_version())),
            }
        }
        let too_new = too_new.map(|major| {
            format!(
                "NVRTC {major} is too new for compute capability {architecture}, and no older one was found"
            )
        });
        older.ok_or_else(|| Error::NoCompiler { reason: too_new.or(failure).unwrap_or_default() })
    }

    fn load(path: &Path) -> Result<Self, String> {
        let nvrtc = Nvrtc::open(path)?;
        let folders = toolkit::include_folders(nvrtc.file().as_deref(), nvrtc.major_version());
        let option = |folder: &PathBuf| format!("--include-path={}", folder.display());
        let include_options = folders.iter().map(option).collect();
        Ok(Self { architectures: nvrtc.architectures(), include_options, nvrtc })
    }
}

impl Nvrtc {
    fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: this is NVIDIA's compiler, whose initialisers are fit to run in any process.
        let library = unsafe { Library::new(path) }.map_err(|error| load_failure(&error))?;
        // NVRTC opens its built-ins by bare name, which fails for a folder off the search path.
        for sibling in
            path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten()
        {
            if sibling.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so") {
                // SAFETY: as above. It has to stay loaded.
                std::mem::forget(unsafe { Library::new(sibling.path()) });
            }
        }
        // SAFETY: the table follows `nvrtc.h`.
        unsafe { Self::load(library) }
            .map_err(|symbol| format!("{} lacks {symbol}", path.display()))
    }

    /// Where the dynamic loader found it.
    fn file(&self) -> Option<PathBuf> {
        // SAFETY: zeros are a valid `Dl_info`. The call only looks the address up, and the name that
        // it gives is a C string that lasts while the library is loaded.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(self.nvrtcVersion as *const _, &mut found);
            let name = (!found.dli_fname.is_null()).then(|| CStr::from_ptr(found.dli_fname))?;
            std::path::absolute(OsStr::from_bytes(name.to_bytes())).ok()
        }
    }

    fn major_version(&self) -> u32 {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: writes two integers.
        unsafe { (self.nvrtcVersion)(&mut major, &mut minor) };
        major as u32
    }

    fn architectures(&self) -> Vec<c_int> {
        let mut count = 0;
        // SAFETY: the first call writes the number of integers that the second one writes.
        unsafe {
            if (self.nvrtcGetNumSupportedArchs)(&mut count) != 0 {
                return Vec::new();
            }
            let mut architectures = vec![0; count as usize];
            (self.nvrtcGetSupportedArchs)(architectures.as_mut_ptr());
            architectures
        }
    }
}

struct Program {
    nvrtc: &'static Nvrtc,
    handle: Handle,
}

impl Program {
    fn new(nvrtc: &'static Nvrtc, unit: &Unit<'_>) -> Result<Self> {
        let own = CStrings::new([unit.text, unit.name])?;
        let names = CStrings::new(unit.headers.iter().map(|(name, _)| name))?;
        let texts = CStrings::new(unit.headers.iter().map(|(_, text)| text))?;
        let mut handle = 0;
        // SAFETY: every pointer is a live C string, and both lists have the stated length.
        let code = unsafe {
            (nvrtc.nvrtcCreateProgram)(
                &mut handle,
                own.pointers[0],
                own.pointers[1],
                names.count(),
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            )
        };
        match code {
            0 => Ok(Self { nvrtc, handle }),
            _ => Err(Error::Driver {
                call: "nvrtcCreateProgram",
                code,
                description: "NVRTC could not take the source".into(),
            }),
        }
    }

    /// Takes a matching pair of calls; the result is empty if the program has no such product.
    fn fetch(
        &self,
        size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
        contents: unsafe extern "C" fn(Handle, *mut c_char) -> c_int,
    ) -> Vec<u8> {
        let mut len = 0;
        // SAFETY: the first call writes the number of bytes that the second one writes.
        unsafe {
            if size(self.handle, &mut len) != 0 || len == 0 {
                return Vec::new();
            }
            let mut bytes = vec![0u8; len];
            contents(self.handle, bytes.as_mut_ptr().cast());
            bytes
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is destroyed only here.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}

/// A C array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let owners: Result<Vec<_>, _> =
            texts.into_iter().map(|text| CString::new(text.as_ref())).collect();
        let owners = owners.map_err(|error| {
            Error::invalid(
                "CUDA source",
                format!("it has a NUL at byte {}; save it as UTF-8 text", error.nul_position()),
            )
        })?;
        Ok(Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
