fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (mut source, mut buffer) = (gpu.pinned_from(&[1u8, 2])?, gpu.zeros(2)?);
    let backwards = gpuferry::Layout::with_element_strides([2], [-1])?;
    stream.scope(|s| s.copy(backwards.over(&source[..]), &mut buffer))?;
    source[0] = 2;
    Ok(())
}
