//! Compiles CUDA source with NVRTC, which is loaded on first use.
#![allow(non_snake_case, reason = "the names are NVRTC's")]

use std::ffi::{CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

use super::driver::{load_failure, text_of};
use super::table::{Handle, entry_points};
use crate::error::{Error, Result};
use crate::info::Version;

entry_points!(Nvrtc {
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
    let nvrtc = Nvrtc::get(driver.major)?;
    let wanted = (architecture.major * 10 + architecture.minor) as c_int;
    let Some(nearest) = nvrtc.architectures().into_iter().filter(|&known| known <= wanted).max()
    else {
        return Err(Error::NoCompiler {
            reason: format!("the one found is too new for compute capability {architecture}"),
        });
    };
    let target = format!(
        "--gpu-architecture={}_{nearest}",
        if nearest == wanted { "sm" } else { "compute" }
    );
    let names_target =
        |option: &String| option.starts_with("--gpu-architecture") || option.starts_with("-arch");
    let target = (!unit.options.iter().any(names_target)).then_some(&target);
    let options = CStrings::new(target.into_iter().chain(unit.options))?;

    let program = Program::new(nvrtc, unit)?;
    // SAFETY: the program is live, and `options` holds that many C strings.
    let status = unsafe {
        (nvrtc.nvrtcCompileProgram)(program.handle, options.count(), options.pointers.as_ptr())
    };
    if status != 0 {
        let log = text_of(&program.fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog));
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

impl Nvrtc {
    fn get(driver_major: u32) -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
        let loaded = NVRTC.get_or_init(|| {
            let mut first_failure = None;
            for path in candidates(driver_major) {
                match Self::open(&path) {
                    Ok(nvrtc) => return Ok(nvrtc),
                    Err(failure) => first_failure = first_failure.or(Some(failure)),
                }
            }
            Err(first_failure.unwrap_or_default())
        });
        loaded.as_ref().map_err(|reason| Error::NoCompiler { reason: reason.clone() })
    }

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

/// Where to look, the newest version that the driver can run first.
fn candidates(driver_major: u32) -> Vec<PathBuf> {
    if let Some(path) = std::env::var_os("GPUFERRY_NVRTC").filter(|path| !path.is_empty()) {
        return vec![path.into()];
    }
    let toolkits = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(std::env::var_os)
        .chain(["/usr/local/cuda".into()]);
    let folders: Vec<_> = [PathBuf::new()]
        .into_iter()
        .chain(toolkits.map(|root| Path::new(&root).join("lib64")))
        .collect();
    let names = (12..=driver_major)
        .rev()
        .map(|major| format!("libnvrtc.so.{major}"))
        .chain(["libnvrtc.so".into()]);
    names.flat_map(|name| folders.iter().map(move |folder| folder.join(&name))).collect()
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
