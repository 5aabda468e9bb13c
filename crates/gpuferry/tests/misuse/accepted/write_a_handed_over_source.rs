fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (mut source, mut buffer) = (gpu.pinned_from(&[1u8])?, gpu.zeros(1)?);
    source[0] = 3;
    let mut source = stream.start_upload(source, &mut buffer)?.wait()?;
    source[0] = 2;
    Ok(())
}
