//! Files that people take for safetensors files.
#![forbid(unsafe_code)]

/// How much of a file's start tells its format.
pub(super) const SIGNATURE_BYTES: usize = 32;
pub(super) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What the file is, and what to do about it.
pub(super) fn recognise(start: &[u8]) -> Option<&'static str> {
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start).trim_ascii_start();
    Some(match start {
        [0x80, 2..=5, ..] | [b'P', b'K', 3, 4, ..] => {
            "it is a pickle or a ZIP archive, as torch.save writes, and loading one can run code; convert it to safetensors"
        }
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file; get the model as safetensors",
        [0x1f, 0x8b, 8, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is compressed; unpack it first",
        [0xff, 0xfe, b'{', 0, ..] | [0xfe, 0xff, 0, b'{', ..] => {
            "it is text in UTF-16; save it as UTF-8"
        }
        _ if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, and not the file itself; run `git lfs pull` in its folder"
        }
        _ if text.get(..5).is_some_and(|tag| {
            [b"<!doc", b"<html"].iter().any(|known| tag.eq_ignore_ascii_case(*known))
        }) =>
        {
            "it is a web page; download the file itself"
        }
        _ => return None,
    })
}
