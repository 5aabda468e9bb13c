fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (mut source, mut buffer) = (gpu.pinned_from(&[1u8])?, gpu.zeros(1)?);
    stream.scope(|s| s.copy(&source[..], &mut buffer))?;
    source[0] = 2;
    assert_eq!(stream.download(&buffer)?, [1]);
    Ok(())
}
