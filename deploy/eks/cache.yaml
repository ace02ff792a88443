# envsubst < cache.yaml | kubectl apply --filename -
# The cache needs locks and renames, which EFS has and a mounted S3 bucket lacks.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: kvferry-efs
provisioner: efs.csi.aws.com
parameters:
  provisioningMode: efs-ap
  fileSystemId: ${FILE_SYSTEM}
  directoryPerms: "700"
  uid: "1000"
  gid: "1000"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvferry-cache
spec:
  storageClassName: kvferry-efs
  accessModes: [ReadWriteMany]
  resources:
    # Required, but EFS has no size.
    requests: {storage: 500Gi}
