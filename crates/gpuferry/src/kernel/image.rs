//! Looks into PTX and cubins before the driver does.
#![forbid(unsafe_code)]

use object::Endianness;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::error::{Error, Result};

/// The names that follow `.entry`, outside comments.
pub(super) fn ptx_kernels(ptx: &str) -> Vec<String> {
    let mut code = String::new();
    let mut rest = ptx;
    while let Some((before, after)) = rest.split_once('/') {
        code.extend([before, " "]);
        rest = match after.as_bytes().first() {
            Some(b'/') => after.split_once('\n').map_or("", |(_, rest)| rest),
            Some(b'*') => after[1..].split_once("*/").map_or("", |(_, rest)| rest),
            _ => after,
        };
    }
    code.push_str(rest);
    let words: Vec<_> = code
        .split(|c: char| c.is_whitespace() || "(){;".contains(c))
        .filter(|word| !word.is_empty())
        .collect();
    words.windows(2).filter(|pair| pair[0] == ".entry").map(|pair| pair[1].to_owned()).collect()
}

/// A cubin's kernels. The driver takes no length, so this also checks that nothing is cut off.
pub(super) fn cubin_kernels(cubin: &[u8]) -> Result<Vec<String>> {
    read_cubin(cubin).map_err(|error| {
        Error::invalid(
            "cubin",
            format!(
                "these {} bytes are no whole cubin ({error}); make one with nvcc --cubin",
                cubin.len()
            ),
        )
    })
}

fn read_cubin(cubin: &[u8]) -> Result<Vec<String>, String> {
    /// The flag in a symbol's `st_other` that marks a kernel.
    const ENTRY: u8 = 0x10;
    let text = |error: object::Error| error.to_string();

    let header = FileHeader64::<Endianness>::parse(cubin).map_err(text)?;
    let endian = header.endian().map_err(text)?;
    if header.e_machine(endian) != elf::EM_CUDA {
        return Err("it is not for a GPU".into());
    }
    for segment in header.program_headers(endian, cubin).map_err(text)? {
        segment.data(endian, cubin).map_err(|_| "a segment is cut short")?;
    }
    let sections = header.sections(endian, cubin).map_err(text)?;
    for section in sections.iter() {
        // Uninitialised memory has a size but no bytes, under section types of NVIDIA's own.
        let name = String::from_utf8_lossy(sections.section_name(endian, section).map_err(text)?);
        if !(name.contains(".nv.shared")
            || name.contains(".nv.local")
            || name.ends_with(".nv.global"))
        {
            section.data(endian, cubin).map_err(text)?;
        }
    }
    let symbols = sections.symbols(endian, cubin, elf::SHT_SYMTAB).map_err(text)?;
    let kernels = symbols
        .iter()
        .filter(|symbol| symbol.st_type() == elf::STT_FUNC && symbol.st_other.0 & ENTRY != 0);
    kernels
        .map(|symbol| {
            Ok(String::from_utf8_lossy(symbols.symbol_name(endian, symbol).map_err(text)?)
                .into_owned())
        })
        .collect()
}

/// The plain name in the symbol of a global C++ function: `scale` in `_Z5scalePff`.
pub(super) fn plain_name(symbol: &str) -> &str {
    let demangled = symbol.strip_prefix("_Z").and_then(|rest| {
        let (length, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
        rest.get(..length.parse().ok()?)
    });
    demangled.unwrap_or(symbol)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_in_comments_are_not_kernels() {
        let ptx = "// .entry no(\n.visible .entry one(.param .u64 p) {}\n/* .entry nor // */ .entry\n\ttwo\n{ }";
        assert_eq!(ptx_kernels(ptx), ["one", "two"]);
    }

    #[test]
    fn only_simple_mangled_names_are_undone() {
        let names = ["_Z5scalePff", "scale", "_ZN2ns1fEv", "_Z99x", "_Z"].map(plain_name);
        assert_eq!(names, ["scale", "scale", "_ZN2ns1fEv", "_Z99x", "_Z"]);
    }

    #[test]
    fn a_section_beyond_the_file_is_found_whatever_its_type() {
        let whole = include_bytes!("../../tests/contract/kernels.cubin");
        let header = FileHeader64::<Endianness>::parse(&whole[..]).unwrap();
        let sections = header.sections(Endianness::Little, &whole[..]).unwrap();
        let (index, _) = sections.section_by_name(Endianness::Little, b".nv.info").unwrap();
        let offset_field = header.e_shoff(Endianness::Little) as usize + 64 * index.0 + 24;
        let mut damaged = whole.to_vec();
        damaged[offset_field + 5] = 1;
        assert!(cubin_kernels(whole).is_ok() && cubin_kernels(&damaged).is_err());
    }

    #[test]
    fn other_files_are_no_cubins() {
        let program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        for bytes in [&[][..], b"\x7fELF", b".version 8.0", &program] {
            assert!(matches!(
                cubin_kernels(bytes),
                Err(Error::InvalidArgument { what: "cubin", .. })
            ));
        }
    }
}
