fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (buffer, mut result) = (stream.upload(&[7u8])?, gpu.pinned_zeros(1)?);
    stream.scope(|s| {
        s.copy(&buffer, &mut result)?;
        assert_eq!(result[0], 7);
        Ok(())
    })?;
    Ok(())
}
