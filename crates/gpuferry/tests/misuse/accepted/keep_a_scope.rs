fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut buffer = gpu.zeros::<u8>(1)?;
    let escaped = stream.scope(|s| Ok(s.stream()))?;
    escaped.copy(&[1], &mut buffer)?;
    assert_eq!(stream.download(&buffer)?, [1]);
    Ok(())
}
