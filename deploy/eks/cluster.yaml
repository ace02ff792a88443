# envsubst < cluster.yaml | eksctl create cluster --config-file -
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig

metadata:
  name: kvferry
  region: ${AWS_REGION}
  version: "1.35"

# The first is the capacity reservation's. EKS needs a second.
availabilityZones: ["${ZONE}", "${OTHER_ZONE}"]

addonsConfig:
  autoApplyPodIdentityAssociations: true

addons:
  - name: eks-pod-identity-agent
  - name: vpc-cni
    # Without this, network policies are accepted and have no effect.
    configurationValues: '{"enableNetworkPolicy": "true"}'
  - name: aws-efs-csi-driver

# For coordinators and routers.
managedNodeGroups:
  - name: general
    instanceType: m7i.2xlarge
    desiredCapacity: 2
    privateNetworking: true
    # Coordinators use the workers' image, which is large.
    volumeSize: 200
    labels: {node-type: general}
