fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let (buffer, mut host) = (stream.upload(&[7u8])?, gpu.pinned_zeros(1)?);
    stream.scope(|s| {
        let lent = s.lend(&mut host);
        s.copy(&buffer, &lent)?;
        drop(lent);
        assert_eq!(host[0], 7);
        Ok(())
    })?;
    assert_eq!(host[0], 7);
    Ok(())
}
