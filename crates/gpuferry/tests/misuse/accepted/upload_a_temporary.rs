fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut buffer = gpu.zeros(1)?;
    let source = gpu.pinned_from(&[1u8])?;
    stream.scope(|s| s.copy(&source, &mut buffer))?;
    assert_eq!(stream.download(&buffer)?, [1]);
    Ok(())
}
